"""The decode step of a padded batch whose layers all have plain attention, over a cache of fixed size.

`paged` runs these models too, and all others. This step stays for them in `generate` because its speed has
been measured on a GPU, and that of `paged` has not.
"""

from .engine import FixedEngine
