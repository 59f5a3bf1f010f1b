"""The kernels that apply and train networks of separable filters."""
