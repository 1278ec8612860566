"""The sets of perturbations that an attack may use. Importing a threat model's module registers it."""

from askvit.threat_models import corruptions as corruptions
from askvit.threat_models import lp as lp
from askvit.threat_models import patch as patch
from askvit.threat_models import sparse as sparse
from askvit.threat_models import spatial as spatial
from askvit.threat_models import transform as transform
