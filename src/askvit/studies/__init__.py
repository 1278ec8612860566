"""The papers' tables and figures as reproducible experiments."""

from askvit.studies import ask_vit, findings, resnet_se_vit

STUDIES = {study.name: study for study in (*ask_vit.STUDIES, *resnet_se_vit.STUDIES, *findings.STUDIES)}
