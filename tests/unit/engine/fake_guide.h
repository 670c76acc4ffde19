/* A guide that allows anything for a while, and then half of the letters: which half depends on all its
 * tokens so far. */
#pragma once
#include "text/token_guide.h"

token_guide *fake_guide_new(int32_t n_free);
