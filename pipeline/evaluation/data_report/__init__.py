"""The page that `pipeline inspect --report` writes, for checking a store before training."""
