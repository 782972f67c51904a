"""The conversion of models from and to the formats of other tools."""
