"""The kernel that applies a separable bank and dense layers."""
