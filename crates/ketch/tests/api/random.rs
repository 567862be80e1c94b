//! The random operators.

use ketch::{Options, Target};
use ketch_onnx::testing::Sketch;

use crate::{on, on_each_target, run, start};

on_each_target!(
    a_seed_repeats_from_session_to_session_but_not_from_run_to_run,
    draws_have_their_distributions,
    dropout_drops_only_in_training
);

fn a_seed_repeats_from_session_to_session_but_not_from_run_to_run(options: Options) {
    let sketch = Sketch::new(17, "a = RandomUniform shape=[8] seed=3.0; b = RandomUniform shape=[8]; output a b");
    let (mut one, mut other) = (start(&sketch, &options), start(&sketch, &on(Target::Ref)));
    let [first, second] = [(); 2].map(|()| [&mut one, &mut other].map(|session| run(session, "").unwrap()));
    assert_eq!((&first[0][0], &second[0][0]), (&first[1][0], &second[1][0]));
    assert_ne!(first[0][0], second[0][0]);
    assert_ne!(first[0][1], first[1][1]);
}

fn draws_have_their_distributions(options: Options) {
    let text = "input chances f32[4000]; input logits f32[1,3]
        u = RandomUniformLike chances low=2.0 high=4.0 seed=1.0; n = RandomNormalLike chances mean=1.0 scale=3.0 seed=1.0
        b = Bernoulli chances seed=1.0; classes = Multinomial logits sample_size=4000 seed=1.0; m = Cast classes to=1
        output u n b m";
    let inputs = format!("chances f32[4000] 0.25; logits f32[1,3] 0 -inf {}", 3f32.ln());
    let outputs = run(&mut start(&Sketch::new(17, text), &options), &inputs).unwrap();
    for (output, (mean, variance)) in outputs.iter().zip([(3.0, 1.0 / 3.0), (1.0, 9.0), (0.25, 0.1875), (1.5, 0.75)]) {
        let draws = output.elements::<f32>().unwrap();
        let average = |of: &dyn Fn(f32) -> f32| draws.iter().map(|&draw| of(draw)).sum::<f32>() / draws.len() as f32;
        // Four standard errors.
        assert!((average(&|draw| draw) - mean).abs() < 4.0 * (variance / 4000.0f32).sqrt());
        assert!((average(&|draw| (draw - mean).powi(2)) / variance - 1.0).abs() < 0.1);
    }
    assert!(!outputs[3].elements::<f32>().unwrap().contains(&1.0));
}

fn dropout_drops_only_in_training(options: Options) {
    let text = "input x f32[4000]; input ratio f32[]; input training bool[]
        y kept = Dropout x ratio training seed=1; mask = Cast kept to=1; output y mask";
    let mut session = start(&Sketch::new(17, text), &options);
    for (ratio, training, share) in [(0.75, 1, 0.25), (0.5, 1, 0.5), (0.0, 1, 1.0), (0.75, 0, 1.0)] {
        let outputs =
            run(&mut session, &format!("x f32[4000] 3; ratio f32[] {ratio}; training bool[] {training}")).unwrap();
        let [y, mask] = [0, 1].map(|position| outputs[position].elements::<f32>().unwrap());
        assert!(y.iter().zip(mask).all(|(&y, &kept)| y == kept * 3.0 / share));
        // Four standard errors.
        assert!((mask.iter().sum::<f32>() / 4000.0 - share).abs() <= 4.0 * (share * (1.0 - share) / 4000.0).sqrt());
    }
}
