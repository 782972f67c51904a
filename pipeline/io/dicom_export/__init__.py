"""Writing results as DICOM objects that belong to the study of their source series."""
