"""Readers of the files that contain named structures: RTSTRUCT, DICOM SEG and .seg.nrrd."""
