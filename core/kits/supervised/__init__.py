"""Classification and regression, and a multilayer perceptron."""
