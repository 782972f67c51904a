"""Reads the DICOM series in a directory into memory with SimpleITK, and writes nothing."""

import sys

import SimpleITK as sitk

reader = sitk.ImageSeriesReader()
reader.SetFileNames(reader.GetGDCMSeriesFileNames(sys.argv[1]))
reader.Execute()
