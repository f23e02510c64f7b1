# How `osct train` tunes a pretrained captioner. These settings suit `photos` training photos.

model: HuggingFaceTB/SmolVLM-256M-Instruct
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

# The seconds are one core's, on captions, and serve only for the first estimate of the time.
warm_start: {epochs: 3, rate: 1e-3, seconds_a_photo: 0.9, flags: [--criterion, image_cross_entropy]}
rl: {epochs: 6, rate: 1e-3, seconds_a_photo: 2.0, flags: [--criterion, scst]}
seconds_to_extract: 2.5
