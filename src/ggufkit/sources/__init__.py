"""Where models come from: folders, the Hugging Face Hub, and the files of a checkpoint."""
