"""Each public function, called on a `Problem`'s options. It gives a value to differentiate, and the rest."""

import jax

import purepen

OF_TWO_BATCHES = ("fake", "alpha", "fake_args", "reduction", "kind", "loss")


def without(options, *names):
    return {name: value for name, value in options.items() if name not in names}


def first(tree):
    return jax.tree.leaves(tree)[0]


def auxiliary(real, fake):
    """An `extra`, in either framework, that couples the samples."""
    return (first(real) ** 2).mean() * jax.tree.leaves(fake)[-1].mean(), {"real": real}


def on_both(output, gradient):
    """A loss for `gradient_loss`."""
    return (first(output).mean() - 1) * (first(gradient) ** 3).mean(), {"gradient": gradient}


def penalty(critic, params, **options):
    return purepen.penalty(critic, params, **without(options, "loss")), {}


def critic_loss(critic, params, **options):
    value, stats = purepen.critic_loss(critic, params, **options)
    return value, stats._asdict()


def value_and_grad(critic, params, **options):
    found = purepen.value_and_grad(critic, params, **without(options, "loss", "reduction"))
    return None, dict(zip("vg", found, strict=True))


def per_sample_grads(critic, params, **options):
    return None, {"rows": purepen.per_sample_grads(critic, params, **without(options, "reduction", "method"))}


def input_gradients(critic, params, real, kind, **options):
    options = without(options, *OF_TWO_BATCHES, "weight", "detach", "detach_args")
    return None, {"gradients": purepen.input_gradients(critic, params, real, kind=kind, **options)}


def gradient_loss(critic, params, real, **options):
    return purepen.gradient_loss(critic, params, real, loss=on_both, **without(options, *OF_TWO_BATCHES))


def path_length(critic, params, real, weight, **options):
    options = {name: options[name] for name in ("key", "args", "kwargs", "score", "backend", "detach_args")}
    value, mean = purepen.path_length(critic, params, real, weight / 10, decay=0.3, **options)
    return value, {"mean": mean}
