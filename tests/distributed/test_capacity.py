"""A live job grows. Spares are in test_etcd.py."""

from harness import fault, train


def test_a_job_grows_from_two_replicas_to_three_and_needs_the_third(fork_server, tmp_path):
    grow = [fault(2, 4, "rejoin"), fault(2, 5, "rejoin")]
    lose = [fault(36, 0), fault(36, 2)]  # Both of the first copies of half the units.
    run = train(fork_server, tmp_path, "parallel.max_dp=3", "train.steps=38", faults=[*grow, *lose])
    assert run.degrees()[0] == [2, 2, 0] and [2, 2, 2] in run.degrees() and not run.events("rollback")
    assert all(next(layout for layout in run.events("layout")[::-1] if layout["step"] < 36)["batch"])
    run.assert_exact()
