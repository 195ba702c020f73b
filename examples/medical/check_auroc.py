"""Check a run's logged scores against scikit-learn's: python check_auroc.py RUN_FOLDER"""

import sys

import torch
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

import fedalign

run = fedalign.load_run(sys.argv[1])
inputs, labels = map(torch.cat, zip(*fedalign.load_federation(run.config).batches("test", 0, 1000), strict=True))
with torch.no_grad():
    logits = run.model()(inputs).double()
positive = logits.softmax(dim=1)[:, 1]
expected = {
    "auroc": roc_auc_score(labels, positive),
    "average-precision": average_precision_score(labels, positive),
    "f1": f1_score(labels, positive > 0.5),
}
for name, value in expected.items():
    print(f"{name}: logged {run.summary[name]:.6f}, scikit-learn {value:.6f}")
if any(abs(run.summary[name] - value) > 1e-5 for name, value in expected.items()):
    sys.exit("They differ.")
