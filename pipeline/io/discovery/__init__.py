"""Discovery of the cases, groups, roles and modalities in a directory of scans."""
