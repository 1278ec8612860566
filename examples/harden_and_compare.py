"""Train one model plainly and one adversarially, attack both, and compare them with a paired test."""

import askvit

EPS = 0.15
SMALL_NETWORK = {"widths": 32, "depths": 1, "heads": 2}

for name, training_eps in {"plain": 0, "hardened": EPS}.items():
    model = askvit.train(
        "ask_vit_nano", "digits", eps=training_eps, epochs=4, switches=SMALL_NETWORK, out=f"runs/{name}"
    )
    askvit.evaluate(model, eps=EPS, limit=40, out=f"results/{name}")

print(askvit.compare("results/plain", "results/hardened").markdown())
