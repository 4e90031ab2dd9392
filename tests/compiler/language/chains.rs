//! Regions that meet only once the loops are unrolled and the mapping is known.

use shardwright::testing::Check;
use shardwright_runtime::plan::{Call, Planner};
use shardwright_runtime::{Architecture, Checkpoint, Device, Mapping, Options};

mod model {
    shardwright::include_model!("../../models/chains.model", unfused);
}

/// Rows for part of a warp, for three warps, and for more turns than one.
fn configs() -> [String; 3] {
    [(3, 5), (1, 768), (4, 1100)].map(|(heads, width)| {
        format!(r#"{{"model_type": "chains", "head_count": {heads}, "head_width": {width}}}"#)
    })
}

fn check(device: Device) {
    for config in configs() {
        let check = Check::new(&config).unwrap().on(device);
        check
            .same(&model::ARCHITECTURE, &model::unfused::ARCHITECTURE)
            .unwrap();
    }
}

fn most_regions_in_a_launch(model: &Architecture) -> usize {
    let checkpoint = Checkpoint::random(&configs()[0]).unwrap();
    let planner = Planner::new(&checkpoint, &[model], &Options::default(), (1, 64, None)).unwrap();
    let plan = planner.plan(&Mapping::default()).unwrap();
    let launches = plan.ranks[0]
        .sections
        .iter()
        .flat_map(|section| &section.launches);
    let is_region = |call: &&Call| matches!(call, Call::Region { .. });
    launches
        .map(|launch| launch.calls.iter().filter(is_region).count())
        .max()
        .unwrap()
}

#[test]
fn chained_regions_give_what_single_operations_give() {
    check(Device::Cpu);
    Check::new(&configs()[0])
        .unwrap()
        .split(&model::ARCHITECTURE)
        .unwrap();
}

#[test]
fn regions_are_chained_unless_fusion_is_forbidden() {
    assert_eq!(most_regions_in_a_launch(&model::ARCHITECTURE), 4);
    assert_eq!(most_regions_in_a_launch(&model::unfused::ARCHITECTURE), 1);
}

#[test]
#[ignore = "needs a GPU"]
fn on_the_gpu() {
    check(Device::Cuda);
}
