"""The training methods, one in each module. Importing a module registers its method as a value of `objective`."""

from askvit.training.methods import gaussian as gaussian
from askvit.training.methods import mixed as mixed
from askvit.training.methods import n_fgsm as n_fgsm
from askvit.training.methods import nuat as nuat
from askvit.training.methods import pgd as pgd
from askvit.training.methods import plain as plain
from askvit.training.methods import trades as trades
