"""Translations of Paddle's operators, by their names in Paddle 3. Importing fills the table."""

from opweld.formats.common.table import import_families

import_families(__name__, __path__)
