"""How far a finite network is from its limit, and the width that brings it close."""
