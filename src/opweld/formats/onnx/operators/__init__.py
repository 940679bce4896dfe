"""The default domain. Importing a family registers its translations.

An operator that none of them has is translated as the function body in its schema.
"""

from opweld.formats.common.table import import_families

import_families(__name__, __path__)
