"""The verdicts under a patch, a rotation and shift, and a user's transform."""

from askvit.attacks.geometric.patch_check import check_patch_gradients
from askvit.attacks.geometric.patch_rounds import run_patch_escalation, run_patch_random_search, run_patch_search
from askvit.attacks.geometric.spatial_search import run_spatial_search
from askvit.attacks.geometric.transform_search import run_transform_search
from askvit.attacks.suites.definition import VerdictDefinition, register_verdict
from askvit.threat_models.patch import Patch
from askvit.threat_models.spatial import Spatial
from askvit.threat_models.transform import Transform

register_verdict(
    Patch,
    VerdictDefinition(
        search=run_patch_search,
        gradient_free_search=run_patch_random_search,
        check=check_patch_gradients,
        escalation=run_patch_escalation,
    ),
)
register_verdict(Spatial, VerdictDefinition(search=run_spatial_search))
register_verdict(Transform, VerdictDefinition(search=run_transform_search))
