import os
from unittest import mock

import sklearn.base  # This imports SciPy, which must not see the setting below.

# Beside array-api-compat, scikit-learn 1.6 cannot import its checks without this setting.
with mock.patch.dict(os.environ, SCIPY_ARRAY_API="1"):
    import sklearn.utils.estimator_checks  # noqa: F401
