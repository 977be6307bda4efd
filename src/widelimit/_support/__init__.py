"""What every other part needs: errors, checks, random streams and the parallel map."""
