"""The experiments of the paper and of the lecture, and their figures."""
