"""Changes to a few elements, and the comparison of a sweep with whole reruns."""

from tests.oracle import assert_close


def nudged(index):
    def change(value):
        value[index] = (value[index] + 1) % 2 if not value.is_floating_point() else value[index].cos() + 0.5
        return value

    return change


def assert_like_reruns(run, changes, tolerance=1e-8, **options):
    swept = run.sweep(changes, **options)
    assert_close(swept, [run.rerun(change, partial=False).output for change in changes], tolerance)
    return swept
