"""Core ML folders in ANEMLL's layout, for Apple's Neural Engine. Nothing here has run on Apple hardware."""
