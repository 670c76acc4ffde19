/* How many threads are worth running. */
#pragma once

/* The physical cores that this process may use, within its control group's quota. At least 1. */
int usable_cores(void);
