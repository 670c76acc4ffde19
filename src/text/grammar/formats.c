#include "base/numbers.h"
#include "text/grammar/pattern.h"

#include <string.h>

#define YEAR "(\\d{3}[1-9]|\\d\\d[1-9]0|\\d[1-9]00|[1-9]000)"
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|(\\d\\d" FOURTH "|" FOURTH "00)-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" CLOCK ")"

#define COUNT "\\d{1,9}"
#define HOURS "T(" COUNT "H(" COUNT "M(" COUNT "S)?)?|" COUNT "M(" COUNT "S)?|" COUNT "S)"
#define DAYS "(" COUNT "Y(" COUNT "M(" COUNT "D)?)?|" COUNT "M(" COUNT "D)?|" COUNT "D)"

#define HEX "[0-9a-fA-F]"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define GROUP HEX "{1,4}"
/* At most so many groups, before and after "::". */
#define AROUND_GAP(before, after)                                                                            \
    "(" GROUP "(:" GROUP "){0," #before "})?::(" GROUP "(:" GROUP "){0," #after "})?"
#define LABEL "[A-Za-z0-9](-?[A-Za-z0-9]){0,19}"
#define PATH_CHAR "([-\\w.~!$&'()*+,;=:@]|%" HEX HEX ")"
#define AUTHORITY "//[-\\w.~]*(:\\d{1,5})?"
#define URI_TAIL "(\\?(" PATH_CHAR "|[/?])*)?(#(" PATH_CHAR "|[/?])*)?"
#define URI "[A-Za-z][-A-Za-z0-9+.]{0,31}:(" AUTHORITY "|" PATH_CHAR "+)(/" PATH_CHAR "*)*" URI_TAIL

const char *pattern_of_format(const char *format) {
    static const struct {
        const char *name, *pattern;
    } formats[] = {
        {"date", "^" DATE "$"},
        {"time", "^" TIME "$"},
        {"date-time", "^" DATE "T" TIME "$"},
        {"duration", "^P(" DAYS "(" HOURS ")?|" HOURS "|" COUNT "W)$"},
        {"uuid", "^" HEX "{8}(-" HEX "{4}){3}-" HEX "{12}$"},
        {"ipv4", "^" OCTET "(\\." OCTET "){3}$"},
        {"ipv6", "^(" GROUP "(:" GROUP "){7}|" AROUND_GAP(0, 5) "|" AROUND_GAP(1, 4) "|" AROUND_GAP(
                     2, 3) "|" AROUND_GAP(3, 2) "|" AROUND_GAP(4, 1) "|" AROUND_GAP(5, 0) ")$"},
        {"hostname", "^" LABEL "(\\." LABEL "){0,5}$"},
        {"email", "^[-\\w+%]+(\\.[-\\w+%]+)*@([A-Za-z0-9]+(-[A-Za-z0-9]+)*\\.)+[A-Za-z]{2,}$"},
        {"uri", "^" URI "$"},
        /* pydantic's, which say nothing about the text */
        {"password", ANY_TEXT},
        {"path", ANY_TEXT},
        {"binary", ANY_TEXT},
    };
    for (int i = 0; i < COUNT_OF(formats); i++)
        if (!strcmp(format, formats[i].name))
            return formats[i].pattern;
    return NULL;
}
