# Times offpolicy_scst against scst, on a target with the paper's three decoder layers. It is meant for long texts.
model: meshed_transformer
beam: 1
split: valid
target: --decoder-layers 3
# At the one-layer model's rate, three layers do not learn.
warm_start: --lr 8e-4 --dropout 0
behaviour: --dropout 0
# In short trials, this gave each method the most for its time.
rl: --samples 32 --extremes 4
variants:
  scst: --criterion scst
  offpolicy: --criterion offpolicy_scst
profiles:
  smoke:
    size: tiny
    warm_start: --max-update 20
    behaviour: --max-update 20
    rl: --max-update 10
  small:
    size: small
    warm_start: --max-update 1500
    behaviour: --max-update 900
    variants:
      scst: --max-update 200 --validations 4
      offpolicy: --max-update 250 --validations 3
