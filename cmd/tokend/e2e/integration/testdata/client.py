"""Call the URL in argv with the token on stdin, as an SDK does and as pip does."""

import json
import sys
import urllib.error
import urllib.request

url, token = sys.argv[1], sys.stdin.read()

sdk = urllib.request.build_opener()
sdk.addheaders = [("Authorization", "Token " + token)]

passwords = urllib.request.HTTPPasswordMgrWithPriorAuth()
passwords.add_password(None, url, "__token__", token, is_authenticated=True)
basic = urllib.request.HTTPBasicAuthHandler(passwords)
basic.http_error_401 = lambda *_: None  # report a refusal, and do not try again

for opener in sdk, urllib.request.build_opener(basic):
    try:
        print(opener.open(url).read().decode())
    except urllib.error.HTTPError as refusal:
        print(refusal.code, json.load(refusal)["error"])
