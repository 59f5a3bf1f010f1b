"""Makes a PyTorch network's convolutions separable. Nothing else imports PyTorch."""
