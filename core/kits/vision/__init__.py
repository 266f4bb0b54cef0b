"""Images: folders of them, augmentations, and convolutional models."""
