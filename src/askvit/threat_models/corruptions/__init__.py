"""The 15 common corruptions of Hendrycks and Dietterich (2019). Importing this package registers the threat model."""

from askvit.threat_models.corruptions import threat_model as threat_model
