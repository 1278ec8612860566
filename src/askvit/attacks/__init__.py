"""The attacks, one file for each method, with one runner and one verifier. Importing an attack registers it."""

from askvit.attacks.base import Access as Access
from askvit.attacks.base import Attack as Attack
from askvit.attacks.black_box.cgba import CGBA as CGBA
from askvit.attacks.black_box.parsimonious import Parsimonious as Parsimonious
from askvit.attacks.black_box.rays import RayS as RayS
from askvit.attacks.black_box.rgf import PRGF as PRGF
from askvit.attacks.black_box.rgf import RGF as RGF
from askvit.attacks.black_box.square import Square as Square
from askvit.attacks.gradient.apgd import APGD as APGD
from askvit.attacks.gradient.apgd import APGDT as APGDT
from askvit.attacks.gradient.cw import CW as CW
from askvit.attacks.gradient.deepfool import DeepFool as DeepFool
from askvit.attacks.gradient.fab import FAB as FAB
from askvit.attacks.gradient.pgd import BIM as BIM
from askvit.attacks.gradient.pgd import DI2FGSM as DI2FGSM
from askvit.attacks.gradient.pgd import FGSM as FGSM
from askvit.attacks.gradient.pgd import MDI2FGSM as MDI2FGSM
from askvit.attacks.gradient.pgd import PGD as PGD
from askvit.attacks.output import AttackOutput as AttackOutput
from askvit.attacks.state import AttackState as AttackState
from askvit.attacks.suites import corruptions_verdict as corruptions_verdict
from askvit.attacks.suites import geometric_verdicts as geometric_verdicts
from askvit.attacks.suites import lp_verdict as lp_verdict
from askvit.attacks.suites.autoattack import AutoAttack as AutoAttack
from askvit.attacks.suites.verdict import Verdict as Verdict
