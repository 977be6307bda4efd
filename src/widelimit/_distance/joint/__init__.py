"""How far a finite network is from its limit: exactly, within a bracket, or from two samples."""
