//! The steps that tuning runs, on ranks that hold a live sequence.

use shardwright::{Engine, Request, Tuning};

use super::{degrees, reference, run};

#[test]
fn leave_its_cache_and_its_state_alone() {
    let mut in_groups = degrees(2, 1);
    (in_groups.mapping.attention_dp, in_groups.drafts) = (2, 2);
    for (case, mut options) in [
        ("nemotron-h", degrees(2, 2)),
        ("deepseek-v3-mtp", in_groups),
    ] {
        let (checkpoint, request) = (reference(case), Request::new(vec![5, 9, 2], 12));
        (options.max_batch, options.max_length) = (4, Some(400));
        options.graph_tokens = vec![16];
        let expected = run(&checkpoint, &options, std::slice::from_ref(&request));

        let mut engine = Engine::load(&checkpoint, shardwright::models::ALL, &options).unwrap();
        engine.add(request).unwrap();
        let mut events = engine.step().unwrap();
        assert_eq!(engine.tune(Tuning::default()).unwrap(), []);
        while !engine.is_idle() {
            events.extend(engine.step().unwrap());
        }
        let tokens = Vec::from_iter(events.iter().filter_map(|event| event.token));
        assert_eq!(tokens, expected[0].tokens, "{case}");
    }
}
