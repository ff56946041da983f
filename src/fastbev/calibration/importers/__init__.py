"""One reader for each format of calibration, and the joining of what they read into a rig."""
