from nvstore.base.units import MIB
from nvstore.protocol.checkpoints import (
    CheckpointReport,
    Outcome,
    RankRecord,
    RoundRecord,
    Terms,
)
from nvstore_client.cli.flight_record import print_summary, summarise

SECOND = 10**9
OPENED = 1_700_000_000 * SECOND


def voter(rank, after_s, host="gpu1"):
    return RankRecord(rank, host, "voted", 100 * MIB, OPENED, OPENED + int(after_s * SECOND))


def writer(rank, host="gpu2"):
    return RankRecord(rank, host, "writing", 0, OPENED, 0)


def open_round(ranks, world_size, now_s):
    record = RoundRecord(Outcome(7, "open"), Terms("job", world_size), OPENED, 0, tuple(ranks))
    return summarise("v:/step", CheckpointReport(None, record, OPENED + int(now_s * SECOND)))


def test_ranks_far_behind_the_others_are_stragglers_and_absent_ones_are_missing():
    round = open_round([voter(0, 2), voter(1, 2.5), voter(2, 9), writer(3)], 6, now_s=10).round
    assert round.stragglers == (2, 3)
    assert round.missing == (4, 5)
    assert round.ranks[0].bytes_per_s == 50 * MIB


def test_jitter_makes_no_straggler():
    assert open_round([voter(0, 0.01), voter(1, 0.3), writer(2)], 3, 0.5).round.stragglers == ()


def test_nobody_straggles_before_the_first_vote():
    assert open_round([writer(0), writer(1)], 2, now_s=500).round.stragglers == ()


def test_a_thousand_ranks_fit_a_screen_that_names_the_slow_one(capsys):
    ranks = [writer(rank, "slow-host") if rank == 777 else voter(rank, 1) for rank in range(1000)]
    print_summary(open_round(ranks, 1024, now_s=30), every_rank=False)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 32
    assert "stragglers  rank 777 on slow-host" in lines
    assert "missing     ranks 1000-1023" in lines
    assert any(line.split()[:3] == ["777", "slow-host", "writing"] for line in lines)


def test_a_host_name_is_shown_as_text(capsys):
    print_summary(open_round([writer(0, "[red]x[/red]:smile:\x1b[2J")], 1, 1), every_rank=True)
    assert "[red]x[/red]:smile:\\x1b[2J" in capsys.readouterr().out
