from sepdask.display import throughput


def test_a_slow_job_does_not_round_to_nothing():
    assert throughput(31_250.2) == "31,250 voxels a second"
    assert throughput(31_250_200) == "31.3 million voxels a second"
