"""Where a state comes from: a checkpoint, a pretrained model, another run, or its seed."""
