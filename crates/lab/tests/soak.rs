//! A short soak, in which every fault comes once.

use lab::soak::Soak;

#[test]
fn nothing_is_lost_or_leaked_under_every_fault_and_the_checks_can_fail() {
    let mut soak = Soak::start(env!("CARGO_BIN_EXE_lab").into(), 4, false).unwrap();
    soak.longest_fault = 8;
    soak.run_calmly(3).unwrap();
    let testimony = soak.run(|round| round == Soak::ROUNDS_OF_ALL_FAULTS).unwrap();
    assert!(testimony.delays.len() >= 2, "the writers have not felt both hangs: {:?}", testimony.delays);
    let kills = soak.tally.keys().filter(|what| what.starts_with("kill ")).count();
    assert!(kills == 9 && soak.tally.contains_key("shut down unflushed"), "{:?}", soak.tally);
    assert!(soak.tally["clone"] >= 2 && soak.tally["copy is whole"] > soak.tally["snapshot"], "{:?}", soak.tally);
    assert!(soak.tally["moved"] >= 3 && soak.tally["backup is whole"] >= 2, "{:?}", soak.tally);

    assert!(soak.ensure_no_warning().unwrap_err().to_string().contains("there are Warnings"));
    assert!(soak.ensure_no_leak().unwrap_err().to_string().contains(".img"));
    soak.plant_loss().unwrap();
    assert!(soak.check().unwrap_err().to_string().contains("has lost 1, the first being"));
    soak.finish().unwrap();
}
