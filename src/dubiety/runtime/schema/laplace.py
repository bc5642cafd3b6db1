"""Stored classes, and their migrations: laplace."""

from dubiety.runtime.schema.nodes import Step, to

TAGS = {
    "method.laplace": "laplace.method:Laplace",
    "posterior.linearised": "laplace.posterior:Linearised",
    "laplace.block": "network.jacobians.layers:WeightBlock",
    "laplace.block_gaussian": "laplace.gaussian:BlockGaussian",
    "laplace.joint_gaussian": "laplace.gaussian:JointGaussian",
    "laplace.dense": "laplace.linalg.dense:DenseCovariance",
    "laplace.woodbury": "laplace.linalg.dense:WoodburyCovariance",
    "laplace.kronecker": "laplace.linalg.kronecker:KroneckerCovariance",
    "method.nngp": "processes.method:NNGP",
    "posterior.process": "processes.posterior:Process",
    "process.conditioned": "processes.regression:Conditioned",
    "process.variances": "processes.kernel:LayerVariances",
}

FROM_VERSION_1: dict[str, Step] = {
    "Laplace": to("method.laplace"),
    "Linearised": to("posterior.linearised", smoothing=0.1),
    "WeightBlock": to("laplace.block"),
    "BlockGaussian": to("laplace.block_gaussian"),
    "JointGaussian": to("laplace.joint_gaussian"),
    "DenseCovariance": to("laplace.dense"),
    "WoodburyCovariance": to("laplace.woodbury"),
    "KroneckerCovariance": to("laplace.kronecker"),
    "NNGP": to("method.nngp"),
    "Process": to("posterior.process"),
    "Conditioned": to("process.conditioned"),
    "LayerVariances": to("process.variances"),
}
