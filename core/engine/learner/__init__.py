"""The train state and the step that advances it. All of it is pure, and compiled."""
