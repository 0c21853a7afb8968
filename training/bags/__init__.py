"""MNIST, the bag classifier's recipe and its evaluation."""
