"""What is assembled from many answers: a report, a check of scaling, and published figures."""

import numpy as np

# The built-in inputs. The first is the paper's; it does not list the others that it used.
INPUTS = np.array([[1, 1, 1], [1, -1, 0.5], [-0.5, 2, 0], [0, 1, -1], [2, 0.5, -1], [-1, -1, 1.5]])
INPUTS.flags.writeable = False
