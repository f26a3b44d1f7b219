temperature: 1.4
temperature_last: true
min_p: 0.08
epsilon_cutoff: 3
eta_cutoff: 9.5
repetition_penalty: 1.15
dry_multiplier: 0.6
dry_sequence_breakers: '"\n", "»"'
top_a: 0
