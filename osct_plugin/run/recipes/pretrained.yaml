# How `osct train` tunes a pretrained captioner. These settings suit `photos` training photos.

# Its loss on photos that it had not yet seen was below SmolVLM-500M's and SmolVLM-256M's.
model: HuggingFaceTB/SmolVLM2-500M-Video-Instruct
# With fewer training photos than this, a model from scratch is the poorer choice.
below_photos: 1000
prompts:
  captions: Describe the photo in one short sentence.
  paragraphs: Describe the image in detail.

photos: 100
# Epochs are multiplied by (photos / the data's photos) to this power.
epochs_fall_by: 0.5
# In photos. Each brings up to five references, or its samples.
batch_size: 4
# On a GPU the batch grows with the photos, between these.
gpu_batch_size: [8, 32]

warm_start: {epochs: 3, rate: 1e-3, seconds_a_photo: 2.3}
rl: {epochs: 3, rate: 1e-3, seconds_a_photo: 4.5}
seconds_to_extract: 2.5
seconds_to_decode: 1.5

# The seconds serve only for the first estimate of the time. They are one core's, for a language model
# of this many weights and texts of this many tokens.
weights: 350_000_000
tokens: 12
# A photo's prefix, which its five texts share, costs as much as this many more tokens in each.
prefix_as_tokens: 15

# What RL keeps for a photo's texts, for each token, layer and unit of the language model's width.
bytes_a_hidden_value: 490
