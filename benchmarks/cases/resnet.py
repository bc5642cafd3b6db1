"""All-weights Kronecker Laplace on ImageNet's ResNet-18, at 224 by 224: time and peak memory.

The images are Fashion-MNIST's, enlarged. The curvature does not depend on labels, so the network's
own are used.
"""

import resource
import time
from functools import partial

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import dubiety
from benchmarks import harness
from benchmarks.resnet import ResNet18

ROWS, PREDICTED = 128, 8


@torch.no_grad()
def run(options: harness.Options) -> None:
    net = ResNet18().eval()
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    images = next(iter(np.load(options.data / "images" / "fashion_mnist_test.npz").values()))
    small = torch.tensor(images[: ROWS + PREDICTED]).reshape(-1, 1, 28, 28) / 64 - 2
    x, new = (
        torch.nn.functional.interpolate(small, 224, mode="bilinear")
        .expand(-1, 3, -1, -1)
        .split(ROWS)
    )
    y = torch.cat([net(part).argmax(1) for part in x.split(16)])
    method = dubiety.methods.Laplace(structure="kronecker", probes=1)
    fit = partial(dubiety.fit, net, (x, y), "categorical", method=method, pretrained=True)
    start, posterior, fitted = time.process_time(), fit(), time.process_time()
    p, predicting = posterior.predict(new), time.process_time() - fitted
    print(posterior.summary(), "\n")
    harness.header("fit, CPU s", "predict, CPU s", "peak MB", "mutual information")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000
    harness.row([fitted - start, predicting, peak, float(p.mutual_information.mean())])
