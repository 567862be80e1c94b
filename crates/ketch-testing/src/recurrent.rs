//! Recurrent layers of every kind, which random graphs do not have.

use crate::Case;

/// Nine steps, so that random lengths fit. Each row is the cell, the type, the size, the number of sequences, each
/// direction, the activations, the clip, and the extra operand's elements for each unit.
const LAYERS: &[&str] = &[
    "lstm f32 48 1 false,true sigmoid,tanh,tanh,sigmoid,tanh,tanh inf 0",
    "lstm f32 128 3 false sigmoid,tanh,tanh inf 3",
    "lstm_coupled f16 20 300 true hard_sigmoid(0.2,0.5),softsign,elu(0.7,0) 0.6 3",
    "lstm f32 204 11 false,true sigmoid,tanh,tanh,sigmoid,softplus,scaled_tanh(0.9,1.1) inf 3",
    "gru f32 37 5 false,true sigmoid,tanh,hard_sigmoid(0.3,0.4),leaky_relu(0.1,0) 0.9 0",
    "gru f32 260 2 true sigmoid,tanh inf 0",
    "gru_reset_last f64 64 2 false sigmoid,tanh inf 1",
    "gru_reset_last f32 259 1 false sigmoid,tanh inf 1",
    "plain f32 1 4 false,true relu,affine(0.5,0.1) inf 0",
    "plain f32 100 2 false thresholded_relu(0,0) 0.8 0",
];

/// Every cell and activation, at sizes that fit one block of a GPU and sizes that do not.
pub fn recurrent_layers() -> impl Iterator<Item = Case> {
    LAYERS.iter().map(|row| {
        let fields: Vec<_> = row.split(' ').collect();
        let [cell, ty, size, batch, backward, activations, clip, extras] = fields[..] else { panic!("{row}") };
        let [h, extras] = [size, extras].map(|number| number.parse::<usize>().expect("a number"));
        let (gates, states) = match &cell[..3] {
            "lst" => (4, 2),
            "gru" => (3, 1),
            _ => (1, 1),
        };
        let (d, width, rows) = (backward.split(',').count(), gates * h, 9 + states);
        let operands = if extras == 0 { "%x, %w, %i, %l" } else { "%x, %w, %i, %l, %e" };
        Case::with_weights(
            &format!(
                r#"%x = input "x" : {ty}[9,{batch},{d},{width}]
               %w = input "w" : {ty}[{d},{width},{h}]
               %i = input "i" : {ty}[{states},{d},{batch},{h}]
               %n = input "n" : i64[{batch}]
               %nine = constant [9] : i64[1]
               %all = broadcast %nine : i64[{batch}]
               %l = sub %all, %n : i64[{batch}]
               %e = input "we" : {ty}[{d},{}]
               %y = recurrent {operands} cell={cell} backward=[{backward}] activations=[{activations}] clip={clip} \
                    : {ty}[{rows},{d},{batch},{h}]
               output "y" = %y"#,
                extras * h
            )
            .replace("\\\n", ""),
        )
    })
}
