# How `osct train` tunes a pretrained VLM.

# Its loss on images that it had not yet seen was below SmolVLM-500M's and SmolVLM-256M's.
model: HuggingFaceTB/SmolVLM2-500M-Video-Instruct
prompts:
  captions: Describe the photo in one short sentence.
  paragraphs: Describe the image in detail.

# A stage goes through this many images, counting repeats, but the warm start through all at least once.
# A new adapter with fewer than those `updates` gets a higher learning rate, up to `max_lr_scale` times.
# On 100 images, that lowered the held-out loss as much as adapting every linear layer did, in less time.
# The loss was higher after 3 epochs than after 1.5.
# Batches are in images. Each brings up to five references, or its samples.
warm_start: {images: 150, max_epochs: 3, batch_size: 4, lr: 1.0e-3, updates: 160, max_lr_scale: 2}
# Four times this RL added at most 1 CIDEr. With GRPO's loss and averaged checkpoints, it added 1 to 3.
rl: {images: 200, images_for_own_reward: 360, max_epochs: 6, batch_size: 4, lr: 1.0e-3}
# After a warm start on this many images, RL has less to teach, and keeps more at this learning rate.
# After a warm start on 1,000 Flickr8k images, 3e-4 led 1e-3 on validation, by 108.3 CIDEr to 100.7.
gentle_rl: {images: 640, lr: 3.0e-4}

# Where the plan chooses the model, it reads only the images that a CPU can get through in these minutes,
usual_minutes: 170
# but no fewer than these.
min_images: {train: 300, valid: 50, test: 150}
# A model from scratch is considered from this many training images,
scratch_from_images: 1000
# or from this many if the VLM spells the references' words in that many tokens each.
# English takes about 1.2 tokens a word, Chinese 2.1 and German 2.4. Only Chinese was measured:
# from scratch won by 32.9 CIDEr.
foreign: {images: 300, tokens_per_word: 1.8}

# Nominal costs. The seconds are one nominal core's, for a language model of this many weights.
weights: 409_000_000
seconds_to_extract: 3.3
seconds_per_token: 0.022
# What an example costs, in forward and backward passes over its prefix and over a caption.
passes: {warm_start: [1, 5], rl: [1, 13], decoding: [0.4, 4]}

# What RL keeps for an image's captions, for each token, layer and unit of the language model's width.
bytes_per_hidden_value: 490
# A token of the prefix, which its captions share, takes this share of that.
prefix_share: 0.18
