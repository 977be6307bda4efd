"""What is assembled from many answers: a report, and the reproductions of published figures."""
