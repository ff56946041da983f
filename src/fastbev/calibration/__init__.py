"""Importing, checking and fitting the calibration of a rig."""
